"""Files to pixels, and masks to class ids."""
