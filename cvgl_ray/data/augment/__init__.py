"""Augmentation of whole batches on the training device. Each image's result depends on its own draws alone."""
