"""ATDMNet (Fu et al.): a top-down decoder with agent attention and top-k dynamic masks."""
