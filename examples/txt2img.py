"""Makes an image with OneDiff through the API of a WebUI that was started with --api."""

import argparse
import base64
import json
import urllib.request
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--url", default="http://127.0.0.1:7860")
parser.add_argument("--size", type=int, default=512)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("txt2img.png"))
args = parser.parse_args()

job = {"prompt": args.prompt, "width": args.size, "height": args.size, "steps": args.steps, "script_name": "OneDiff"}
request = urllib.request.Request(
    f"{args.url}/sdapi/v1/txt2img", json.dumps(job).encode(), {"Content-Type": "application/json"}
)
with urllib.request.urlopen(request) as response:
    result = json.load(response)

args.output.write_bytes(base64.b64decode(result["images"][0]))
print(f"{args.output}: made by {json.loads(result['info'])['extra_generation_params']['OneDiff']}")
