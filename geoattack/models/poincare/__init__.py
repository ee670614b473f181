"""The Poincaré ResNet (van Spengler, Berkhout and Mettes, 2023) and its Euclidean twin."""
