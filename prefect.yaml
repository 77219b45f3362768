# `nibbleflow up` deploys these to a local server; docs/operations.md has the steps for your own.
name: nibbleflow

# Workers import the installed package, so there is nothing to pull.
pull: []

definitions:
  pool: &pool
    name: nibbleflow
    job_variables:
      env:
        PREFECT_LOGGING_EXTRA_LOGGERS: nibbleflow
        PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW: ignore

deployments:
  - name: default
    entrypoint: nibbleflow.flows.release.release
    work_pool: *pool

  - name: default
    entrypoint: nibbleflow.flows.nightly.nightly
    work_pool: *pool
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
        slug: every-night

  - name: default
    entrypoint: nibbleflow.flows.promote.promote
    work_pool: *pool

  - name: default
    entrypoint: nibbleflow.flows.rollout.rollout
    work_pool: *pool

  # A release's stages, for its quantize_on and evaluate_on. Give each the pool that has its hardware.
  - name: default
    entrypoint: nibbleflow.flows.stages.quantize
    work_pool: *pool

  - name: default
    entrypoint: nibbleflow.flows.stages.evaluate
    work_pool: *pool
