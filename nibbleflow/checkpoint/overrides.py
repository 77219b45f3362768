"""The entry of config.json that nibbleflow itself overrides. Importing this costs nothing."""

LOADS_MTP_LAYER = "nibbleflow_loads_mtp_layer"  # by which an engine asks for that layer too
