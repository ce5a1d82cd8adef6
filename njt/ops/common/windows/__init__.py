"""What convolution, pooling and interpolation share."""
