"""How secrets get into a child, and how they are kept out of what it says.

`placeholders` fills in `{{cred:NAME}}`. `masking` replaces a secret's value with a label.
"""
