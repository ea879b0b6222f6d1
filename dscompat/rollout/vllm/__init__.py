"""The vLLM backends. vLLM is an optional dependency, so these modules import it lazily."""
