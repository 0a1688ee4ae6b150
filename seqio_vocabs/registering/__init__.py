"""SeqIO's Task and Mixture as adapters over a recipe, and registering them from Python or Gin."""

# Importing Gin imports all of our modules, to register their names. That must not start in the middle of one of them.
import gin  # noqa: F401
