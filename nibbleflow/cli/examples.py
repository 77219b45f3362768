"""The examples with which each command's help ends. Each is a comment and a command for a shell."""

EXAMPLES = {
    "nibbleflow": r"""
        # See the whole lifecycle on a small model.
        nibbleflow demo

        # Read about one command.
        nibbleflow release --help
    """,
    "demo": r"""
        # Run the demo on the CPU, even if there is a GPU.
        nibbleflow demo --device cpu
    """,
    "release": r"""
        # Quantize a model, and make it smol@production if it passes on GSM8K.
        nibbleflow release HuggingFaceTB/SmolLM2-360M-Instruct --name smol

        # Release a LoRA fine-tune, judged on your own questions.
        nibbleflow release runs/lora --name support --dataset questions.csv

        # Check a settings file, and see what its release would fetch, reuse and run.
        nibbleflow release --config release.toml --dry-run

        # Judge the release that a settings file describes, but promote nothing.
        nibbleflow release --config release.toml --no-promote --report report.html
    """,
    "fetch": r"""
        # Download a model now, so that later commands can run with --offline.
        nibbleflow fetch HuggingFaceTB/SmolLM2-360M-Instruct
    """,
    "verify": r"""
        # Check a folder after copying it from another machine.
        nibbleflow verify models/smol-nvfp4
    """,
    "quantize": r"""
        # Quantize a model with the default recipe.
        nibbleflow quantize HuggingFaceTB/SmolLM2-360M-Instruct smol-nvfp4

        # Calibrate on your own text, and keep a tenth of the weights in FP8.
        nibbleflow quantize runs/sft sft-nvfp4 --calibration chats.jsonl \
            --fp8-share 0.1
    """,
    "serve": r"""
        # Serve the version that is in production, on port 30000.
        nibbleflow serve --model-path smol@production

        # Serve a 16-bit model in NVFP4, and take a trainer's weights likewise.
        nibbleflow serve --model-path Qwen/Qwen3-8B --quantization nvfp4_online
    """,
    "eval": r"""
        # Score a stored version on the first 200 questions of GSM8K.
        nibbleflow eval smol@production --num-questions 200

        # Score a running server on your own questions, and save every answer.
        nibbleflow eval http://127.0.0.1:30000 --dataset questions.csv \
            --json > answers.json
    """,
    "compare": r"""
        # Judge a quantized folder against the model that it was made from.
        nibbleflow compare HuggingFaceTB/SmolLM2-360M-Instruct smol-nvfp4

        # Judge two files that `eval --json` wrote, and write a report.
        nibbleflow compare before.json after.json --report report.html
    """,
    "push": r"""
        # Store a folder as a version of the model smol.
        nibbleflow push smol-nvfp4 --name smol
    """,
    "pull": r"""
        # Copy the version that is in production into a new folder.
        nibbleflow pull smol@production smol-nvfp4
    """,
    "promote": r"""
        # Put a version that has passed the gate into production.
        nibbleflow promote smol@3f9c2a71b0de

        # Promote a version that has not passed, and record why.
        nibbleflow promote smol@3f9c2a71b0de --force --reason "The loss is accepted"
    """,
    "rollback": r"""
        # Point smol@production back at the version that it named before.
        nibbleflow rollback smol --reason "Replies became too long"
    """,
    "list": r"""
        # List the versions of one model in a store on S3.
        nibbleflow list smol --store s3://my-bucket/models
    """,
    "show": r"""
        # Show the version that is in production, and its verdict.
        nibbleflow show smol@production
    """,
    "report": r"""
        # Save a version's report, to open it in a browser.
        nibbleflow report smol@production report.html

        # Print a link to the page that shows production's nightly runs.
        nibbleflow report smol@production --trend --link
    """,
    "publish": r"""
        # Read the model card first, and upload nothing.
        nibbleflow publish smol@production my-org/smol-nvfp4 --dry-run

        # Upload the version that is in production to a private repository.
        nibbleflow publish smol@production my-org/smol-nvfp4
    """,
    "history": r"""
        # See who moved the aliases of smol, when and why.
        nibbleflow history smol
    """,
    "gc": r"""
        # See what would be removed if the last 30 days were kept.
        nibbleflow gc --keep-days 30 --dry-run
    """,
    "nightly": r"""
        # Check one model, and send any alarm to a Slack block in Prefect.
        nibbleflow nightly smol --notify slack-webhook/team
    """,
    "rollout": r"""
        # Move two running servers to the version that is in production.
        nibbleflow rollout smol@production http://one:30000 http://two:30000
    """,
    "up": r"""
        # Run the service, with its pages at http://127.0.0.1:4200.
        nibbleflow up --store s3://my-bucket/models
    """,
}
