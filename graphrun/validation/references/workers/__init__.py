"""What runs in the child process: `serve`, and one module for each runtime.

A runtime's module has a `VERSION`, and a function `load(model, options, providers)`. That gives a
function from the inputs by name to a list of values. These modules are sent to the child as
bytecode and import nothing from graphrun, so it starts quickly wherever graphrun lies.
"""
