"""The studies of both papers, rerun beside their published figures. Run `make reproduce`."""
