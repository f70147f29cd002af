"""The replies of the model `arena`, and which of them were kept."""
