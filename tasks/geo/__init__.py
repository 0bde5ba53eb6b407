"""Rasters to RGB, with rasterio. This is all that the geo environment runs."""
