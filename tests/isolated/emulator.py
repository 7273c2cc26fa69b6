"""Run gcp-storage-emulator with an added `x-goog-generation` header on downloads, which TensorStore requires."""

import sys
from contextlib import suppress

from gcp_storage_emulator.__main__ import main
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects


def download_with_generation(request, response, storage, original_download=objects.download):
    with suppress(NotFound):
        metadata = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = metadata["generation"]
    original_download(request, response, storage)


objects.download = download_with_generation
main(sys.argv[1:])
