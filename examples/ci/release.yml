# Copy this file to .github/workflows/, and release.toml to the root of your repository.
name: Release the model

on:
  pull_request:
    paths: [release.toml, "data/**"]
  push:
    branches: [main]
    paths: [release.toml, "data/**"]

permissions:
  contents: read

# A release moves the alias only from where it stood at the start, so those on main take turns.
concurrency:
  group: release-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  release:
    # A pull request from a fork gets no secrets, and must not run on your own machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux] # a machine with a GPU
    timeout-minutes: 120
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # Set this variable to your copy of nibbleflow, as git+https://HOST/PATH.git@COMMIT.
      - name: Install nibbleflow
        env:
          NIBBLEFLOW_SOURCE: ${{ vars.NIBBLEFLOW_SOURCE }}
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "nibbleflow[gpu] @ $NIBBLEFLOW_SOURCE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Show the plan
        run: nibbleflow release --config release.toml --dry-run

      - name: Judge the candidate
        if: github.event_name == 'pull_request'
        run: nibbleflow release --config release.toml --no-promote --report report.html --summary "$GITHUB_STEP_SUMMARY"

      - name: Release it, and promote it if it passes
        if: github.event_name == 'push'
        run: nibbleflow release --config release.toml --report report.html --summary "$GITHUB_STEP_SUMMARY"

      - name: Keep the report, also of a candidate that did not pass
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report.html
          if-no-files-found: ignore
