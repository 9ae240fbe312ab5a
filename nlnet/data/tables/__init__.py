"""Tables of (image, target) references, which readers make and which turn into `Examples`."""
