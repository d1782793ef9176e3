"""Vulkan, DirectX 12 and Metal devices, through wgpu."""
