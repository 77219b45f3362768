"""Sees a request's generations through the engine, for as long as its client stays."""

import asyncio
from dataclasses import dataclass

from fastapi import HTTPException, Request

from nibbleflow.engine.server.generation import NOT_FINITE, Generation
from nibbleflow.engine.server.intake import take_in
from nibbleflow.engine.server.link import Link
from nibbleflow.engine.server.schema import GenerateBody
from nibbleflow.engine.server.text import Detokenizer


@dataclass(frozen=True)
class Generator:
    link: Link
    detokenizer: Detokenizer

    async def run(
        self, body: GenerateBody, request: Request, add_special_tokens: bool = True
    ) -> tuple[list[Generation], bool]:
        """The finished generations, and whether /generate answers them as a list."""
        link = self.link
        generations, as_list = await link.admit(
            take_in(body, link.serving(), self.detokenizer, link.ids, add_special_tokens)
        )
        watcher = asyncio.create_task(self._abort_on_disconnect(request, generations))
        try:
            await asyncio.gather(*(generation.done for generation in generations))
        finally:
            watcher.cancel()
            link.abort(generations)
        if any(generation.failed for generation in generations):
            raise HTTPException(500, NOT_FINITE)
        return generations, as_list

    async def _abort_on_disconnect(self, request: Request, generations: list[Generation]) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.link.abort(generations)
