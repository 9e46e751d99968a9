"""How far a bundle's predictions are from the Torch reference's."""
