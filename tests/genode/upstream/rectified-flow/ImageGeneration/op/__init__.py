raise ImportError("The real package compiles CUDA operators here.")
