"""A folder that Optimum's ORTModel classes load: padded batches, and stock operators only."""
