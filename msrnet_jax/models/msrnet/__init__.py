"""MSRNet (Alghamdi et al.): a shared backbone at several image scales, with a recursive-feedback decoder."""
