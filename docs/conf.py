"""Builds the manual, and runs every example in it. `make docs` is the command."""

import inspect
import logging
import re
from importlib.metadata import version as installed_version
from pathlib import Path

from jupyter_client import AsyncKernelManager
from numpydoc.docscrape import NumpyDocString

project = "hetglmm and curetree"
release = installed_version("hetglmm-curetree")

extensions = ["myst_nb", "numpydoc", "sphinx.ext.autodoc"]
exclude_patterns = ["tables"]  # fragments that pages include
myst_heading_anchors = 3
smartquotes = False  # docstrings quote values that readers copy

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600  # a cell may have to compile kernels
nb_output_stderr = "remove"  # progress bars and the notice of compiling; warnings are raised
# Each kernel would warn of its unencrypted connection, for which myst-nb has no setting.
AsyncKernelManager.transport_encryption = "auto"
logging.getLogger("traitlets").setLevel(logging.WARNING)  # the theme turns on INFO for everyone

default_role = "code"
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, tuple, DataFrame, NDFrame",
    "exclude-members": "data, recall",  # plumbing
}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
numpydoc_show_class_members = False
numpydoc_class_members_toctree = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False

EXAMPLE = re.compile(r"^```python$", re.MULTILINE)
NOTEBOOK_HEADER = f"""---
file_format: mystnb
kernelspec: {{name: python3, display_name: Python}}
---
```{{code-cell}} ipython3
:tags: [remove-cell]
{Path(__file__).with_name("before_examples.py").read_text()}
```
"""


def run_examples(app, page, source):
    """Make a notebook of a page with Python blocks, so that its file can stay plain Markdown."""
    if EXAMPLE.search(source[0]):
        source[0] = NOTEBOOK_HEADER + EXAMPLE.sub("```{code-cell} ipython3", source[0])


def skip_foreign_members(app, what, name, member, skip, options):
    """Leave out what a class only inherits from statsmodels, scikit-learn or pandas."""
    if name.startswith("set_") and name.endswith("_request"):  # scikit-learn generates these
        return True
    if (member.__doc__ or "").startswith("Alias for field"):  # a named tuple's, in its Attributes
        return True
    function = getattr(member, "fget", member)
    library = (getattr(function, "__module__", None) or "").partition(".")[0]
    return True if library in ("pandas", "sklearn", "statsmodels") else None


def inherit_attributes(app, what, name, documented, options, lines):
    """List the attributes that private base classes describe, since those have no entry."""
    if what != "class" or not name.endswith("Results"):
        return
    docstring = NumpyDocString("\n".join(lines))
    attributes = {}
    for base in documented.__mro__:
        if not base.__module__.startswith(("builtins", "statsmodels")):
            for entry in NumpyDocString(inspect.cleandoc(base.__doc__ or ""))["Attributes"]:
                attributes.setdefault(entry.name, entry)
    docstring["Attributes"] = list(attributes.values())
    lines[:] = str(docstring).splitlines()


def setup(app):
    app.connect("source-read", run_examples)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-docstring", inherit_attributes, priority=400)  # before numpydoc
