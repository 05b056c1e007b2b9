"""Left out."""

raise ImportError(
    "onediff.infer_compiler.backends holds the internals of SiliconFlow's compilers, which onediff-sd-webui does not "
    "have. It compiles any torch class as it is, so remove this import and the lines that use it"
)
