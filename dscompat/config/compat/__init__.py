"""The keys and config objects of transformers, TRL and accelerate."""
