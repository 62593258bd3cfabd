"""Linear layers: their weight formats, one frozen decision for each, and the products that carry it out."""
