"""A run at a URL: the store, the objects in it, and fetching them. ``_delivery`` sends them."""
