from types import SimpleNamespace

web = SimpleNamespace(json_response=dict)
