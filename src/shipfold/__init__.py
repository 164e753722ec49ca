"""A spec goes in; a verified branch comes out, or a halt with a reason."""
