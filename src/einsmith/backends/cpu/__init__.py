"""The CPU back end: builds C into shared libraries, and calls them."""
