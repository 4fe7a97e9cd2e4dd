"""The model seam: what the loop asks of a model, and the models that there are."""
