"""Running bundles. Nothing here imports Torch or knows a model family."""
