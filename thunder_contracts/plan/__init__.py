"""From a trace and its contracts to the fix-ups that it needs. Nothing here touches a tensor."""
