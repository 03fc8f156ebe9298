"""`doctor`: a check of the device with a short real run."""
