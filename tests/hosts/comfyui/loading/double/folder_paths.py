import sys

base_path = sys.argv[sys.argv.index("--base-directory") + 1]


def get_filename_list(_folder):
    return []
