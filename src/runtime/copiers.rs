//! An endpoint's copiers: one for each GPU on which it has had a region.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::shared::Shared;
use crate::error::{Error, Result};
use crate::gpu::{Copier, Gpu};
use crate::os::process::without_signals;

impl Shared {
    /// The first call for a GPU waits for its driver, so the endpoint must not be locked.
    pub(crate) fn copier(&self, gpu: Gpu) -> Result<Arc<Copier>> {
        self.check_process()?;
        without_signals(|| {
            let mut copiers = self.copiers.lock();
            if self.is_stopping.load(Ordering::Acquire) {
                return Err(Error::Closed);
            }
            if let Some(copier) = copiers.iter().find(|copier| copier.gpu() == gpu) {
                return Ok(Arc::clone(copier));
            }
            let copier = Copier::start(gpu, Arc::clone(&self.signals.gpu_copies))?;
            super::exit::close_before_gpu_driver_exits();
            copiers.push(Arc::clone(&copier));
            Ok(copier)
        })
    }

    /// Waits for the last copies of an endpoint that has shut down. So does a second caller.
    pub(super) fn stop_copiers(&self) {
        if self.check_process().is_ok() {
            without_signals(|| self.copiers.lock().drain(..).for_each(|copier| copier.stop()));
        }
    }
}
