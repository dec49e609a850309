"""gcp-storage-emulator, plus the one header of the real service that TensorStore insists on."""

import runpy

from gcp_storage_emulator.handlers import objects

download = objects.download


def download_with_generation(request, response, storage, *arguments, **options):
    download(request, response, storage, *arguments, **options)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]


objects.download = download_with_generation
runpy.run_module("gcp_storage_emulator", run_name="__main__")
