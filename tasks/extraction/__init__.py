"""From samples to rows: one decode of each image, batches for every extractor, and the feature cache."""
