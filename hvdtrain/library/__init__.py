"""Private code behind `hvdtrain.keras` and `hvdtrain.tensorflow`."""
