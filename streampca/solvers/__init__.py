"""From sums, or from products alone, to eigenvalues and eigenvectors. Nothing here opens a file."""
