"""From files to model batches: sources, objectives, Tasks and feature converters."""
