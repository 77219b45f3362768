"""The model's layers. They compute on views of the weight arena, and never load anything themselves."""
