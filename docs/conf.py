"""Sphinx's settings. `make docs` builds the site, and fails on any broken link within it."""

import spectp

project, release = "spectp", spectp.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["examples"]
html_theme = "furo"
html_title = f"spectp {release}"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # Docstrings put code between single backticks.

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
