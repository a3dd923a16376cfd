"""What hetglmm and curetree share. Private: nothing here is part of the public interface."""
