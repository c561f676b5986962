"""safedecode on llama.cpp, beside llama.cpp alone."""
