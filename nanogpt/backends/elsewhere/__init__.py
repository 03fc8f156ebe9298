"""A run on a GPU that the user has elsewhere. It gets there and back through its Hub repo."""
