"""Running device plans on a GPU. Only this part of the back end needs NVIDIA's packages."""
