# Deploy with `prefect deploy --all`; docs/flows.md has the steps around it.
name: nibbleflow

# Workers import the installed package, so there is nothing to pull.
pull: []

deployments:
  - name: default
    description: Quantize a model to NVFP4, evaluate it beside its source, store it, and promote it if it passes.
    entrypoint: nibbleflow.flows.release.release
    work_pool:
      name: nibbleflow
      job_variables:
        env:
          PREFECT_LOGGING_EXTRA_LOGGERS: nibbleflow
          PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW: ignore
