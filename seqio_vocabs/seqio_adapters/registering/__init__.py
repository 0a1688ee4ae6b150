"""SeqIO's Task and Mixture as adapters over a recipe, and registering them from Python or Gin."""
