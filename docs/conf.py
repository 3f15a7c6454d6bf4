"""Sphinx's settings. `make docs` builds the site, and fails on any broken link within it."""

import inspect

from sphinx.util.logging import getLogger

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


def warn_of_missing_names(app, environment):
    packages = [spectp, *filter(inspect.ismodule, map(vars(spectp).get, spectp.__all__))]
    for name in (f"{package.__name__}.{one}" for package in packages for one in package.__all__):
        if name not in environment.domains["py"].objects:
            getLogger(__name__).warning("%s is missing from the API reference", name)


def setup(app):
    app.connect("env-check-consistency", warn_of_missing_names)
