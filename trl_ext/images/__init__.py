"""Image files, the tokens that a processor writes for them, and their places in examples and batches."""

from trl_ext.images.files import ImageFile, decoded_image, inspect_image, portable, require_pixels, thumbnail
from trl_ext.images.places import BatchImages, Placed, keyed, placed_in, reference
from trl_ext.images.signs import grounding_placeholder, has_tagged_path, looks_like_an_image
from trl_ext.images.vision import Layout, UnsupportedProcessor, Vision, sees_images
