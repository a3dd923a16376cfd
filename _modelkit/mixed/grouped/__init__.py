"""The likelihood with one grouping factor, whose groups are independent."""
