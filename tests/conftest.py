import gc

# Compiling makes millions of objects, and by default the collector would keep passing over them.
gc.set_threshold(100_000, 20, 100)
