"""The quantization methods. ``registry`` lists them; each has ``quantize(context, goal)``."""
